/* Streams, events and graphs. */

struct capture { unsigned long long id; atomic_int is_open; };
struct CUstream_st { struct capture *capture; int priority; struct queue *queue; };
struct CUevent_st { struct capture *capture; struct mark mark; };

static int is_made(cudaStream_t s) { return (size_t)s > 2; }
static struct capture *open_or_null(struct capture *c) { return c && c->is_open ? c : NULL; }
static struct capture *capture_of(cudaStream_t s) { return is_made(s) ? open_or_null(s->capture) : NULL; }

static struct queue *queue_of(cudaStream_t s) {
  static struct queue *defaults[MAX_DEVICES];
  struct queue **queue = is_made(s) ? &s->queue : &defaults[current];
  WITH_QUEUES(if (!*queue) *queue = new_queue());
  return *queue;
}
static void record(cudaEvent_t e, cudaStream_t s) { *e = (struct CUevent_st){capture_of(s), end_of(queue_of(s))}; }

DOES(cudaError_t cudaStreamCreateWithPriority(cudaStream_t *s, unsigned f, int p), (*s = calloc(1, sizeof **s))->priority = p)
DOES(cudaError_t cudaStreamCreateWithFlags(cudaStream_t *s, unsigned f), *s = calloc(1, sizeof **s))
DOES(cudaError_t cudaStreamCreate(cudaStream_t *s), *s = calloc(1, sizeof **s))
DOES(cudaError_t cudaStreamDestroy(cudaStream_t s), free(s))
DOES(cudaError_t cudaStreamGetPriority(cudaStream_t s, int *p), *p = is_made(s) ? s->priority : 0)
cudaError_t cudaStreamQuery(cudaStream_t s) { CALLED; return has_passed(end_of(queue_of(s))) ? 0 : cudaErrorNotReady; }
DOES(cudaError_t cudaStreamWaitEvent(cudaStream_t s, cudaEvent_t e, unsigned f),
     waits++; enqueue(s, (struct job){.awaited = e->mark});
     if (is_made(s) && open_or_null(e->capture)) s->capture = e->capture)
cudaError_t cudaStreamSynchronize(cudaStream_t s) {
  CALLED;
  reach(end_of(queue_of(s)));
  return capture_of(s) ? fail(cudaErrorStreamCaptureUnsupported) : 0;
}
cudaError_t cudaDeviceSynchronize(void) { CALLED; device_waits++; if (!waits_are_skipped) finish_all(); return refuse_in_capture(); }

DOES(cudaError_t cudaEventCreateWithFlags(cudaEvent_t *e, unsigned f), *e = calloc(1, sizeof **e))
DOES(cudaError_t cudaEventCreate(cudaEvent_t *e), *e = calloc(1, sizeof **e))
DOES(cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *e, cudaIpcEventHandle_t h), *e = calloc(1, sizeof **e))
DOES(cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t *h, cudaEvent_t e), memset(h, 1, sizeof *h))
DOES(cudaError_t cudaEventDestroy(cudaEvent_t e), free(e))
DOES(cudaError_t cudaEventRecord(cudaEvent_t e, cudaStream_t s), record(e, s))
DOES(cudaError_t cudaEventRecordWithFlags(cudaEvent_t e, cudaStream_t s, unsigned f), record(e, s))
cudaError_t cudaEventSynchronize(cudaEvent_t e) { CALLED; reach(e->mark); return refuse_in_capture(); }
DOES(cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t a, cudaEvent_t b), *ms = 0.001f)
cudaError_t cudaEventQuery(cudaEvent_t e) { CALLED; return busy || !has_passed(e->mark) ? cudaErrorNotReady : 0; }

DOES(cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *m),
     enum cudaStreamCaptureMode old = capture_mode; capture_mode = *m; *m = old)
DOES(cudaError_t cudaStreamBeginCapture(cudaStream_t s, enum cudaStreamCaptureMode m),
     *(s->capture = malloc(sizeof *s->capture)) = ((struct capture){(size_t)token(), 1}); open_captures++)
cudaError_t cudaStreamEndCapture(cudaStream_t s, cudaGraph_t *g) {
  CALLED;
  *g = (void *)s->capture;
  s->capture->is_open = 0;
  open_captures--;
  return atomic_exchange(&is_capture_spoilt, 0) ? fail(cudaErrorStreamCaptureInvalidated) : 0;
}
DOES(cudaError_t cudaStreamIsCapturing(cudaStream_t s, enum cudaStreamCaptureStatus *status), *status = capture_of(s) != NULL)

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t s, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *g, const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *count) {
  CALLED;
  struct capture *capture = capture_of(s);
  *status = capture != NULL;
  if (id) *id = capture ? capture->id : 0;
  if (g) *g = (void *)capture;
  if (count) *count = 0;
  return 0;
}
DOES(cudaError_t cudaGraphGetNodes(cudaGraph_t g, cudaGraphNode_t *nodes, size_t *n), *n = nodes ? 0 : 1)
DOES(cudaError_t cudaGraphInstantiate(cudaGraphExec_t *e, cudaGraph_t g, unsigned long long f), *e = token())
DOES(cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *e, cudaGraph_t g, unsigned long long f), *e = token())
DOES(cudaError_t cudaGraphLaunch(cudaGraphExec_t e, cudaStream_t s), )
DOES(cudaError_t cudaGraphDestroy(cudaGraph_t g), )
DOES(cudaError_t cudaGraphExecDestroy(cudaGraphExec_t e), )
