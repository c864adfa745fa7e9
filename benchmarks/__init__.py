"""Each case times scantrial beside a peer, in one run. See docs/results.md."""
