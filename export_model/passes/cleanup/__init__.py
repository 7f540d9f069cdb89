"""Passes that fold, share or remove nodes."""
