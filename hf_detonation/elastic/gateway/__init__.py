"""A node's first process, through which all passes that the node exchanges with the others."""
