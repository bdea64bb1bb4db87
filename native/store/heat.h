// How visits are counted, for eviction and admission.
//
// A record's heat is its count of visits with exponential decay, on a logarithmic scale:
//
//     heat = log2(sum over its visits of 2^(time of the visit / half-life))
//
// Later visits weigh more, so old ones never need to be scaled down, and the passing of time changes no row.
// Config::heat() is the heat of one visit that is made now. So 2^(heat - Config::heat()) is the decayed count, and a
// difference of 1 in heat is a factor of two in visits.
#pragma once

#include "store/config.h"
#include "store/index.h"
#include "store/match.h"

#include <vector>

namespace kvseq::store {

// Returns the heat of two sets of visits together.
double add_heat(double a, double b);

// Counts one request's visit to the records on `path`, which are chunks and then perhaps a checkpoint.
void count_visit(const Config &config, Index &index, const std::vector<Link> &path);

} // namespace kvseq::store
