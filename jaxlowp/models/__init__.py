"""The models that the commands run. They are no part of the public API."""
