gradwire_component(collectives
  SOURCES all_reduce.cc averaging.cc decentralized.cc peer_group.cc
          plan/dense_sums.cc plan/exchange.cc plan/floats.cc plan/settings.cc
          net/channel.cc net/link.cc net/mesh.cc net/operation.cc net/packet.cc net/rendezvous.cc
          net/router.cc
          graph/edge_list.cc graph/named_graphs.cc graph/spectrum.cc topology.cc
          allreduce/all_reduce_core.cc allreduce/lossy_send.cc allreduce/sparse_coding.cc
          averaging/averaging_cores.cc averaging/gossip.cc averaging/neighbourhood.cc averaging/relay.cc
          train/averaging_mixers.cc train/compressed_mixers.cc train/quantizer.cc
          train/training_core.cc
  PUBLIC gradwire::schema gradwire::transport)
