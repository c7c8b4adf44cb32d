"""The language models that the commands run. They are not part of the public API."""
