"""Error reports, plots and the device check."""
