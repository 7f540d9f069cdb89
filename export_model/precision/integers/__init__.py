"""What int8 and int4 share: the forms of a layer, and the search among them."""
