"""Expert parallelism: each rank keeps some of the experts, and the tokens come to them."""
