"""LoRA adapters: read from peft's folders, kept on the host by name, and a few on the device."""
