"""Finding models, and loading them onto a device."""
