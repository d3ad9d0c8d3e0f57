"""What the plugin does only in an open run. `preparing.OpenPreparing` puts these parts in place."""
