"""What is sharded how: axes, `ShardSpec` and `Installation`."""
