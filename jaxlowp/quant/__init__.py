"""What quantized data means: schemes, scale rules, elements and the array that holds them."""
