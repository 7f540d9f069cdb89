"""Graph transformations, one to a file. `order` lists them for each target."""
