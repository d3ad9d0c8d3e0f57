"""All that only an open run needs: its nodes differ, find each other through a coordinator, and come and go."""
