"""The steps of install: validate against the live mesh, shard, bind, report routes."""
