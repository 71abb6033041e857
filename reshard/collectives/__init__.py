"""`jax.lax` collectives made safe, with what each one costs."""
