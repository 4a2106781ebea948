"""The stages of the chunked gated delta rule, as operations of their own."""
