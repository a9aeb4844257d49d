"""AMD cards, through hip-python."""
