"""Works out optimization profiles and their strategies, from traffic and from runs on the CPU."""
