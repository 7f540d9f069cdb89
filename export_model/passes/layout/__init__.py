"""Moving and cancelling Transposes."""
