/* The order of work on streams.
 *
 * Work is normally done at once, which hides every missing wait. In lazy mode it is done as late as
 * CUDA allows: only when the host waits for it, or for something that must come after it. So a copy
 * that fails to wait for another stream reads stale bytes, or overwrites bytes that are still needed.
 */

/* The moment at which a queue has done this many jobs. */
struct mark { struct queue *queue; long jobs; };
/* Once `awaited` has passed, it copies from `from`, or else fills with `value`. */
struct job { struct mark awaited; void *to; const void *from; int value; size_t bytes; struct job *next; };
struct queue { struct job *first, *last; long added, done; struct queue *next; };

static struct queue *queues;
static atomic_int is_lazy;
static pthread_mutex_t queues_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
#define WITH_QUEUES(work) do { pthread_mutex_lock(&queues_lock); work; pthread_mutex_unlock(&queues_lock); } while (0)

static void copy(void *to, const void *from, size_t n);
static void fill(void *p, int value, size_t n);
static struct queue *queue_of(cudaStream_t s);

/* Never freed, since events may outlive their stream. */
static struct queue *new_queue(void) {
  struct queue *queue = calloc(1, sizeof *queue);
  WITH_QUEUES(queue->next = queues; queues = queue);
  return queue;
}

static struct mark end_of(struct queue *queue) {
  struct mark mark;
  WITH_QUEUES(mark = ((struct mark){queue, queue->added}));
  return mark;
}

static int has_passed(struct mark mark) {
  int passed;
  WITH_QUEUES(passed = !mark.queue || mark.queue->done >= mark.jobs);
  return passed;
}

static void reach(struct mark mark);

static void perform(const struct job *job) {
  reach(job->awaited);
  if (job->bytes) job->from ? copy(job->to, job->from, job->bytes) : fill(job->to, job->value, job->bytes);
}

static void reach(struct mark mark) {
  pthread_mutex_lock(&queues_lock);
  while (!has_passed(mark)) {
    struct job *job = mark.queue->first;
    perform(job);
    mark.queue->first = job->next, mark.queue->done++;
    free(job);
  }
  pthread_mutex_unlock(&queues_lock);
}

static void finish_all(void) { WITH_QUEUES(for (struct queue *it = queues; it; it = it->next) reach(end_of(it))); }

static void enqueue(cudaStream_t s, struct job job) {
  if (!is_lazy) return perform(&job);
  struct queue *queue = queue_of(s);
  struct job *added = memcpy(malloc(sizeof job), &job, sizeof job);
  WITH_QUEUES(*(queue->first ? &queue->last->next : &queue->first) = added; queue->last = added; queue->added++);
}
