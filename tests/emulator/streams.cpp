/* Streams that run nothing until they must, and do not follow one another unless told to. */
#include "tests/emulator/emulator.h"

#include <deque>
#include <list>

#include <sched.h>

struct CUstream_st {
    std::deque<emulator::Work> work;
    uint64_t finished = 0;
};

struct CUevent_st {
    emulator::Ticket ticket;
    int gpu;
    bool was_polled;
};

namespace
{

CUstream_st default_stream, callers_own_stream;
std::list<CUstream_st> other_streams;
void *captured;
std::deque<emulator::Work> graph;

CUstream_st *named(cudaStream_t stream)
{
    if (stream == cudaStreamPerThread)
        return &callers_own_stream;
    return stream ? stream : &default_stream;
}

bool run_up_to(const emulator::Ticket &ticket)
{
    CUstream_st *stream = named(ticket.stream);
    for (; stream->finished < ticket.number; stream->finished++) {
        if (!stream->work.front()())
            return false;
        stream->work.pop_front();
    }
    return true;
}

} // namespace

void *emulator::create_stream()
{
    return &other_streams.emplace_back();
}

void emulator::capture(void *stream)
{
    if (stream)
        graph.clear();
    captured = stream;
}

void emulator::replay(void *stream)
{
    std::deque<Work> &work = named(static_cast<cudaStream_t>(stream))->work;
    work.insert(work.end(), graph.begin(), graph.end());
}

void emulator::refuse_in_capture(const char *what)
{
    if (captured)
        refuse("%s during a capture", what);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status)
{
    *status = stream == captured ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

emulator::Ticket emulator::enqueue(cudaStream_t stream, Work work)
{
    current_gpu();
    if (captured && stream == captured) {
        graph.push_back(std::move(work));
        return {};
    }
    refuse_in_capture("work on another stream");
    sp_emulator.default_stream_items += !stream;
    named(stream)->work.push_back(std::move(work));
    return {stream, named(stream)->finished + named(stream)->work.size()};
}

void emulator::enqueue_kernel(cudaStream_t stream, std::function<void()> kernel)
{
    sp_emulator.launches++;
    enqueue(stream, [kernel = std::move(kernel)] {
        open_all_memory();
        kernel();
        return true;
    });
}

bool emulator::advance(const Ticket &ticket)
{
    refuse_in_capture("waiting");
    const bool reached = run_up_to(ticket);
    close_memory();
    return reached;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned)
{
    emulator::current_gpu();
    *stream = static_cast<cudaStream_t>(emulator::create_stream());
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t)
{
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned)
{
    *event = new CUevent_st{{}, emulator::current_gpu(), false};
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    if (event->gpu != emulator::current_gpu())
        emulator::refuse("an event of another GPU");
    emulator::refuse_in_capture("recording an event");
    event->ticket = emulator::enqueue(stream, [] { return true; });
    event->was_polled = false;
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned)
{
    emulator::refuse_in_capture("following an event");
    emulator::enqueue(stream, [ticket = event->ticket] { return run_up_to(ticket); });
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event)
{
    emulator::current_gpu();
    const bool is_first_poll = !event->was_polled;
    event->was_polled = true;
    if (is_first_poll || !emulator::advance(event->ticket))
        return cudaErrorNotReady;
    sp_emulator.waits++;
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
    emulator::current_gpu();
    while (!emulator::advance(event->ticket))
        sched_yield();
    sp_emulator.waits++;
    return cudaSuccess;
}
