"""One live microVM: starting it, capturing it, and finding room for it."""
