"""LoRA adapters: reading PEFT's files, and adding them to some rows of a batch."""
