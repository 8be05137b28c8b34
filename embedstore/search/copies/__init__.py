"""Find the same audio under several speaker ids."""
