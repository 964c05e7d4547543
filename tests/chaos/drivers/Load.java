import java.io.IOException;
import java.io.OutputStream;
import java.time.Duration;
import java.util.*;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.serialization.*;

/**
 * The chaos command's load through Java's client. ../load.py describes its arguments and output.
 * Further arguments are client settings, KEY=VALUE. With a group.id it also reads the topic.
 */
public final class Load {
    private static final int VALUE_BYTES = 100;

    public static void main(String[] args) throws Exception {
        haltOnAnyError();
        Map<String, Object> config = config(args);
        if (config.containsKey("group.id")) {
            new Thread(() -> read(config, args[2])).start();
        }
        write(config, args[0], args[2], Integer.parseInt(args[3]), Long.parseLong(args[4]));
    }

    static void haltOnAnyError() {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
        });
    }

    static Map<String, Object> config(String[] args) {
        Map<String, Object> config = new HashMap<>(Map.of("bootstrap.servers", args[1]));
        for (int i = 5; i < args.length; i++) {
            String[] pair = args[i].split("=", 2);
            config.put(pair[0], pair[1]);
        }
        return config;
    }

    private static void write(Map<String, Object> config, String name, String topic, int partitions, long intervalMs)
            throws InterruptedException {
        Thread input = new Thread(() -> {
            try {
                System.in.transferTo(OutputStream.nullOutputStream());
            } catch (IOException e) {
                e.printStackTrace();
            }
        });
        input.start();
        long number = 0;
        try (var producer = new KafkaProducer<>(config, new StringSerializer(), new StringSerializer())) {
            for (; input.isAlive(); number++) {
                for (int partition = 0; partition < partitions; partition++) {
                    String id = partition + " " + number;
                    String label = name + " " + id;
                    String value = label + " ".repeat(VALUE_BYTES - label.length());
                    long sentMs = System.currentTimeMillis();
                    producer.send(new ProducerRecord<>(topic, partition, null, value), (receipt, error) ->
                            System.out.println(error == null
                                    ? "acked " + id + " " + receipt.offset() + " " + sentMs + " " + System.currentTimeMillis()
                                    : "failed " + id + " " + error.toString().replace('\n', ' ')));
                }
                Thread.sleep(intervalMs);
            }
        }
        System.out.println("sent " + number);
    }

    static void read(Map<String, Object> config, String topic) {
        try (var consumer = new KafkaConsumer<>(config, new StringDeserializer(), new StringDeserializer())) {
            consumer.subscribe(List.of(topic));
            while (true) {
                var lines = new StringBuilder();
                for (var record : consumer.poll(Duration.ofSeconds(1))) {
                    lines.append("read " + record.partition() + " " + record.offset() + " " + record.value().strip() + "\n");
                }
                System.out.print(lines);
            }
        }
    }
}
