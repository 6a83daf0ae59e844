# Silero VAD (MIT). For 512 samples at 16 kHz, from -1 to 1, how likely they are to be speech.
# Each stream of audio is a sequence. Its states start as zeros, as they do in Silero's library.
sequences:
  states:
    memory: {output: next_memory} # the LSTM's
    context: {output: next_context} # the last 64 samples of the chunk before
  # A live stream sends a chunk every 32 ms, so one that is quiet for this long has lost its client.
  idle_timeout: 30s
