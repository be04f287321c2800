"""Programs that run beside vLLM or inside it. They import only the standard library."""
