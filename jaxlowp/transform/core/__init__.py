"""What all transformations share."""
