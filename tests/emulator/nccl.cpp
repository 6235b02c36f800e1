/* A non-blocking NCCL whose messages are files in SHARDPLAN_EMULATOR_FOLDER.
 *
 * A call stays in progress until its stream has run up to its sends, so no peer waits for a stream
 * that nobody drives. Its receives run only when the stream is waited on. */
#include "base/random.h"
#include "tests/emulator/emulator.h"

#include <nccl.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <unistd.h>

using emulator::refuse;

namespace
{

/* The files between this rank and its peers, numbered in each direction. */
class Mail
{
  public:
    const int rank, size;
    bool is_aborted = false;

    Mail(const std::string &id, int own_rank, int ranks)
        : rank(own_rank), size(ranks), prefix(id), sent(ranks), received(ranks)
    {
    }

    void send(int peer, const void *data, size_t bytes)
    {
        const std::string path = name(rank, peer, sent[peer]++), draft = path + ".draft";
        FILE *file = fopen(draft.c_str(), "wb");
        if (!file || fwrite(data, 1, bytes, file) != bytes || fclose(file) != 0 ||
            rename(draft.c_str(), path.c_str()) != 0)
            refuse("cannot write %s", path.c_str());
    }

    /* False if it has not come yet. */
    bool receive(int peer, void *data, size_t bytes)
    {
        const std::string path = name(peer, rank, received[peer]);
        FILE *file = fopen(path.c_str(), "rb");
        if (!file)
            return false;
        if (fread(data, 1, bytes, file) != bytes || fgetc(file) != EOF)
            refuse("rank %d expects %zu bytes, but rank %d sent another size", rank, bytes, peer);
        fclose(file);
        unlink(path.c_str());
        received[peer]++;
        return true;
    }

    bool has_unread(int peer) const
    {
        return access(name(peer, rank, received[peer]).c_str(), F_OK) == 0;
    }

  private:
    const std::string prefix;
    std::vector<long> sent, received;

    std::string name(int from, int to, long number) const
    {
        return prefix + "-" + std::to_string(from) + "-" + std::to_string(to) + "-" +
               std::to_string(number);
    }
};

struct Message {
    int peer;
    void *data;
    size_t bytes;
};

struct Group {
    ncclComm_t comm;
    cudaStream_t stream;
    std::vector<Message> sends, receives;
    std::vector<ncclComm_t> aborts;
};

std::optional<Group> open_group;
std::set<ncclComm_t> communicators;

} // namespace

struct ncclComm {
    std::shared_ptr<Mail> mail; /* queued work may outlive an aborted communicator */
    Mail meetings;
    int gpu;
    std::function<ncclResult_t()> progress; /* of the last call, until that has ended */
    ncclResult_t state;
    emulator::Ticket last_work;
};

namespace
{

void require_idle(ncclComm_t comm)
{
    if (comm->state != ncclSuccess)
        refuse("an NCCL call before the last one has succeeded");
    if (comm->gpu != emulator::current_gpu())
        refuse("an NCCL call while another GPU is current");
}

ncclResult_t start(ncclComm_t comm, std::function<ncclResult_t()> progress)
{
    comm->progress = std::move(progress);
    return comm->state = ncclInProgress;
}

/* NCCL tells GPUs apart by their host and their bus id alone. */
uint64_t place_of(int gpu)
{
    char hostname[256] = "";
    gethostname(hostname, sizeof hostname - 1);
    const char *host = getenv("NCCL_HOSTID") ? getenv("NCCL_HOSTID") : hostname;
    return sp_hash(emulator::bus_of(gpu), host, strlen(host));
}

/* At the start and at the end, every rank tells every other its GPU. */
ncclResult_t start_meeting(ncclComm_t comm, bool is_last)
{
    const uint64_t own = place_of(comm->gpu);
    for (int peer = 0; peer < comm->meetings.size; peer++)
        comm->meetings.send(peer, &own, sizeof own);
    return start(comm, [comm, is_last, own, peer = 0]() mutable {
        for (uint64_t place; peer < comm->meetings.size; peer++) {
            if (!comm->meetings.receive(peer, &place, sizeof place))
                return ncclInProgress;
            if (place == own && peer != comm->meetings.rank)
                return ncclInvalidUsage;
            if (is_last && comm->mail->has_unread(peer))
                refuse("rank %d sent a message that was never received", peer);
        }
        return ncclSuccess;
    });
}

emulator::Ticket enqueue_messages(const Group &group)
{
    const auto mail = group.comm->mail;
    const emulator::Ticket sent = emulator::enqueue(group.stream, [mail, sends = group.sends] {
        for (size_t i = 0; i < sends.size() && !mail->is_aborted; i++) {
            emulator::open_memory(sends[i].data);
            mail->send(sends[i].peer, sends[i].data, sends[i].bytes);
        }
        return true;
    });
    for (const Message &message : group.receives)
        group.comm->last_work = emulator::enqueue(group.stream, [=] {
            emulator::open_memory(message.data);
            return mail->is_aborted || mail->receive(message.peer, message.data, message.bytes);
        });
    return sent;
}

/* As in NCCL, the work reaches the stream only some time after the call, from a new thread. */
ncclResult_t start_group(Group group, const emulator::Work &afterwards = nullptr)
{
    if (group.stream == cudaStreamPerThread)
        group.stream = static_cast<cudaStream_t>(emulator::create_stream());
    return start(group.comm, [=, sent = std::optional<emulator::Ticket>()]() mutable {
        if (!sent) {
            sent = enqueue_messages(group);
            if (afterwards)
                emulator::enqueue(group.stream, afterwards);
        }
        const bool is_captured = sent->number == 0;
        return is_captured || emulator::advance(*sent) ? ncclSuccess : ncclInProgress;
    });
}

Message join_group(void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                   cudaStream_t stream)
{
    const size_t bytes = count * (type == ncclFloat32 ? sizeof(float) : 1);
    require_idle(comm);
    emulator::require_device_memory(data, bytes);
    if (!open_group)
        refuse("a send or receive outside a group, where it may block for good");
    if (peer < 0 || peer >= comm->mail->size)
        refuse("there is no peer %d", peer);
    open_group->comm = comm;
    open_group->stream = stream;
    return {peer, data, bytes};
}

void destroy(ncclComm_t comm)
{
    communicators.erase(comm);
    delete comm;
}

/* Freeing their memory waits for all of the GPU's kernels, and only their own are told to stop. */
void abort_together(const std::vector<ncclComm_t> &aborted)
{
    for (ncclComm_t comm : aborted) {
        comm->mail->is_aborted = true;
        destroy(comm);
    }
    for (ncclComm_t other : communicators) {
        if (!aborted.empty() && !emulator::advance(other->last_work))
            refuse("an abort would wait for good, behind another communicator's kernel");
    }
}

} // namespace

ncclResult_t ncclGetVersion(int *version)
{
    *version = NCCL_VERSION(2, 22, 0);
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclInvalidUsage ? "invalid usage" : "no error";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    static int made;
    const char *folder = getenv("SHARDPLAN_EMULATOR_FOLDER");
    *id = {};
    if (!folder || snprintf(id->internal, sizeof id->internal, "%s/%d-%d", folder, getpid(),
                            made++) >= static_cast<int>(sizeof id->internal))
        refuse("SHARDPLAN_EMULATOR_FOLDER must name a folder, in under 100 bytes");
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    if (config->blocking || rank < 0 || rank >= size)
        refuse("a blocking communicator, or a rank outside it");
    *comm = new ncclComm{std::make_shared<Mail>(id.internal, rank, size),
                         Mail(id.internal + std::string("-meeting"), rank, size),
                         emulator::current_gpu(),
                         nullptr,
                         ncclSuccess,
                         {}};
    communicators.insert(*comm);
    return start_meeting(*comm, false);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state)
{
    if (comm->state == ncclInProgress)
        comm->state = comm->progress();
    *state = comm->state;
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    require_idle(comm);
    return start_meeting(comm, true);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    require_idle(comm);
    destroy(comm);
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    if (open_group)
        open_group->aborts.push_back(comm);
    else
        abort_together({comm});
    return ncclSuccess;
}

ncclResult_t ncclGroupStart()
{
    open_group.emplace();
    return ncclSuccess;
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    const Message message = join_group(const_cast<void *>(from), count, type, peer, comm, stream);
    open_group->sends.push_back(message);
    return ncclSuccess;
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    const Message message = join_group(to, count, type, peer, comm, stream);
    open_group->receives.push_back(message);
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd()
{
    const Group group = open_group.value();
    open_group.reset();
    abort_together(group.aborts);
    return group.comm ? start_group(group) : ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    const size_t bytes = count * sizeof(float), ranks = comm->mail->size;
    require_idle(comm);
    emulator::require_device_memory(from, bytes);
    emulator::require_device_memory(to, bytes);
    if (type != ncclFloat32)
        refuse("an all-reduce of other than floats");
    const auto all = std::make_shared<std::vector<float>>(ranks * count);
    Group group = {comm, stream, {}, {}, {}};
    for (int peer = 0; peer < comm->mail->size; peer++) {
        group.sends.push_back({peer, const_cast<void *>(from), bytes});
        group.receives.push_back({peer, all->data() + peer * count, bytes});
    }
    return start_group(group, [=] {
        float *results = static_cast<float *>(to);
        emulator::open_memory(to);
        std::copy_n(all->data(), count, results);
        for (size_t i = count; i < ranks * count; i++) {
            float &result = results[i % count];
            result = op == ncclMax ? std::max(result, (*all)[i]) : result + (*all)[i];
        }
        return true;
    });
}
