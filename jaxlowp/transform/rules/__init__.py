"""One file of rules for each transformation."""
