"""From users' files, folders and data sets to rows. Nothing here imports from the rest of `data`."""
