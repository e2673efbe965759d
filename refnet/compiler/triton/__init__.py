"""From a Triton kernel to PTX, with no GPU. All use of Triton's internals is here."""
