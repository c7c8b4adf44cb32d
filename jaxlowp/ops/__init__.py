"""The public operations. Each checks its arguments, and leaves the work to a backend."""
