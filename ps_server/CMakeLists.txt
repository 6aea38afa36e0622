gradwire_component(server
  SOURCES ballot.cc catalog.cc donors.cc gathering.cc history.cc job.cc job_state.cc journal.cc meter.cc outer_step.cc record_store.cc recovery.cc
          replayer.cc request_checks.cc reshard.cc roster.cc round_codecs.cc server.cc shard.cc snapshots.cc weights.cc
          clientele.cc cohort.cc job_federated.cc porter.cc
  PUBLIC gradwire::schema gradwire::transport)
