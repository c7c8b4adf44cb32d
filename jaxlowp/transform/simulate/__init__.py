"""`simulate`: a function in any format."""
