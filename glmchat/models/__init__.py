"""Model families, composed from shared layers."""
