"""Text generation: the decode loop, the KV cache, sampling and token bans."""
