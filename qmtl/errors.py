"""The one exception that the command line prints without a traceback."""


class UserError(ValueError):
    """A problem that the user can mend: bad input, a wrong setting, a full disk."""
