// An application's own threads, behind the parallel-for that an exported model takes. steady.py builds and uses it.
#include <atomic>
#include <chrono>
#include <thread>

namespace {

struct Team {
    std::atomic<unsigned> round{0};
    std::atomic<int> unfinished{0};
    void (*task)(void *, int);
    void *argument;

    void serve(int index) {
        using Clock = std::chrono::steady_clock;
        for (unsigned seen = 0;; seen++) {
            for (auto start = Clock::now(); round == seen;)
                if (Clock::now() - start > std::chrono::milliseconds(2))
                    std::this_thread::sleep_for(std::chrono::milliseconds(1));
            task(argument, index);
            unfinished--;
        }
    }
};

}  // namespace

extern "C" void *team_create(int threads) {
    Team *team = new Team;
    for (int index = 1; index < threads; index++) std::thread(&Team::serve, team, index).detach();
    return team;
}

extern "C" void team_for(void *context, int count, void (*task)(void *, int), void *argument) {
    Team &team = *static_cast<Team *>(context);
    team.task = task, team.argument = argument, team.unfinished = count - 1;
    team.round++;
    task(argument, 0);
    while (team.unfinished) continue;
}
