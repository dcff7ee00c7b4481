"""What a reply holds besides text: reasoning and tool calls. How to find and to demand them."""
