"""Finds the rows, columns and entries that get no gradient, so that compression leaves them where they are."""
