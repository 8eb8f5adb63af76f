// Stands in for NCCL, through files in the folder STAND_IN_MEMORY. Like NCCL at its worst, it waits for ever for a rank
// that has died.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

using namespace std;

struct UniqueId { char text[128]; };
struct Config { size_t size; unsigned magic, version; int blocking; };
struct Communicator { string id; int ranks, rank, round; float* waiting; size_t count; };

static string path(const Communicator& c, int round, int rank) {
  return getenv("STAND_IN_MEMORY") + ("/." + c.id) + "-" + to_string(round) + "-" + to_string(rank);
}

extern "C" {
const char* ncclGetErrorString(int) { return "stand-in"; }

int ncclGetUniqueId(UniqueId* id) { return snprintf(id->text + 100, 28, "nccl%d", getpid()) < 0; }

int ncclCommInitRankConfig(Communicator** c, int ranks, UniqueId id, int rank, Config* config) {
  if (config->size != sizeof(Config) || config->magic != 0xcafebeef || config->blocking || !id.text[100]) return 4;
  *c = new Communicator{id.text + 100, ranks, rank, 0, nullptr, 0};
  return 7;
}

int ncclAllReduce(const float* from, float* to, size_t count, int type, int operation, Communicator* c, void* stream) {
  if (type != 7 || operation != 0 || stream == nullptr) return 4;
  const string mine = path(*c, ++c->round, c->rank);
  FILE* file = fopen((mine + "~").c_str(), "w");
  fwrite(from, 4, count, file);
  fclose(file);
  rename((mine + "~").c_str(), mine.c_str());
  remove(path(*c, c->round - 2, c->rank).c_str());
  c->waiting = to;
  c->count = count;
  return 7;
}

int ncclCommGetAsyncError(Communicator* c, int* status) {
  vector<float> sum(c->count), part(c->count);
  *status = 7;
  for (int rank = 0; c->waiting && rank < c->ranks; rank++) {
    FILE* file = fopen(path(*c, c->round, rank).c_str(), "r");
    if (!file) return usleep(100), 0;
    fread(part.data(), 4, c->count, file);
    fclose(file);
    for (size_t i = 0; i < c->count; i++) sum[i] += part[i];
  }
  if (c->waiting) memcpy(c->waiting, sum.data(), 4 * c->count);
  c->waiting = nullptr;
  return *status = 0;
}

int ncclCommFinalize(Communicator*) { return 7; }
int ncclCommDestroy(Communicator* c) { return delete c, 0; }
int ncclCommAbort(Communicator* c) { return delete c, 0; }
}
