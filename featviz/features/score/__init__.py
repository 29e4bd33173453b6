"""Any objective's value on the user's images."""
