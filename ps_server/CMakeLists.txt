# Each layer includes only those after it: the top, rounds/, journal/, update/.
gradwire_component(server
  SOURCES catalog.cc recovery_responder.cc request_checks.cc rights.cc server.cc shard.cc
          rounds/buffer_averager.cc rounds/deposit_requests.cc rounds/job.cc rounds/meter.cc
          rounds/rewind_vote.cc rounds/roster.cc rounds/round_policy.cc rounds/snapshots.cc
          rounds/greeting.cc rounds/push_assembler.cc rounds/stub_filler.cc rounds/waiters.cc
          journal/backup.cc journal/client_receipts.cc journal/history.cc
          journal/job_state.cc journal/journal.cc
          journal/portion.cc journal/record_store.cc journal/recovery.cc journal/reshard.cc
          update/aggregator.cc update/bearings.cc update/screen.cc update/update_rule.cc
          update/weights.cc update/workforce.cc
  PUBLIC gradwire::schema gradwire::transport)
