"""What a rank's experts compute on the tokens that have come."""
