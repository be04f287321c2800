"""All that imports torch. The components import it late, since every command loads them."""
