"""Everything that knows the insides of transformers and peft."""
