"""The graph transformations that all targets share, one to a file. `order` lists them."""
