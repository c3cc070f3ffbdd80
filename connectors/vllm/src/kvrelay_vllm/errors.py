"""The connector's exceptions."""


class SetupError(ValueError):
    """A configuration error. Its message never contains a password."""
