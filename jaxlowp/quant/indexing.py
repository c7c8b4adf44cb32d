take_rows=None
