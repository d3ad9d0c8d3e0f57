"""The connections of an open run, which live in the `launch` process: direct where possible, else relayed."""
