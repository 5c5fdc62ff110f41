"""What a fit found, in the user's units and without its rows. Results show it, and files hold it."""
